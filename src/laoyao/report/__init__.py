"""`laoyao report`: one self-contained HTML page, generated from the contents of run directories."""
