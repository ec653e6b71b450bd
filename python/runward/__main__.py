"""`python -m runward` is the `runward` command."""

from runward.cli import main

if __name__ == "__main__":
    main()
