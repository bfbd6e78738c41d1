"""Functions that the tests of every tier share."""
