"""`laoyao demo`: run every stage through the real commands, on a corpus that needs no download."""
