"""The command line: one subcommand a file, each with its view. No logic lives here."""
