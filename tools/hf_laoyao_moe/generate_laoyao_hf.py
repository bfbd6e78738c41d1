#!/usr/bin/env python3
"""`laoyao generate`, with the same flags."""

from laoyao.cli import run

if __name__ == "__main__":
    run("generate")
