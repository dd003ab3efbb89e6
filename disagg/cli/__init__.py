"""The `disagg` command. Each subcommand imports what it needs only when it runs, so mistakes are refused at once."""
