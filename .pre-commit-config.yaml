# The hooks run the tools of the `[dev]` extra, so that they have the versions that `.ci/run` uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter, markdown]
      - id: lint-imports
        name: layers and import cycles
        entry: lint-imports
        language: system
        files: ^fitkit/
        pass_filenames: false
