"""Reading tables: from lines to cells to typed columns."""
