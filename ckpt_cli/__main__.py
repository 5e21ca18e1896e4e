"""Where the `ckpt` program starts."""

import gc


def main() -> None:
    # Modules and tables live to the end; at its default pace the collector would walk them again and again.
    gc.set_threshold(200_000)
    from ckpt_cli.commands import app

    app.main()


if __name__ == "__main__":
    main()
