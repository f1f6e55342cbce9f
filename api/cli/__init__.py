"""The `millstream` command. Each subcommand is a module with `configure` and `run`."""
