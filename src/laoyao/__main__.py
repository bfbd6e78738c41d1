"""The entry point of `python -m laoyao`."""

from laoyao.cli import main

if __name__ == "__main__":
    main()
