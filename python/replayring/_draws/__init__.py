"""What an iterator draws from: one table, or a mix of several."""
