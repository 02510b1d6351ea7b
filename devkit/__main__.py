"""`python -m devkit`, which is also how torchrun starts a command."""

from devkit.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
