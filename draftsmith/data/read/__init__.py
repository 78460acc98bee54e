"""Files of any kind -> rows that can be read by number."""
