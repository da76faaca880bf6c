"""Reading each kind of source into raw rows."""
