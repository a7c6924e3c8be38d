"""Lists and pairs the files of an export, and divides them into train, val and test."""
