"""Files and Hub data sets -> rows in one standard shape."""
