"""The model code that is copied into every export. It imports no other module of laoyao."""
