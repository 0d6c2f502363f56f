"""`python -m fitkit` is the `fitkit` command."""

from fitkit.shell import main

if __name__ == "__main__":
    raise SystemExit(main())
