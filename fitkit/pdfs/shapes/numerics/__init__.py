"""The special functions, tables and closed-form integrals behind the built-in shapes."""
