"""`python -m tensorkiln`."""

from tensorkiln.cli import main

if __name__ == "__main__":
    main()
