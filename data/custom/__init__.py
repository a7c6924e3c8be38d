"""Reads an "export", a folder of images and labels as an annotation tool saved it.

`export.check_export` is the way in. It works out a table of pairs (each image with its labels) and
a table of classes, which are all that training needs. Three terms recur:

- An exact table is a classes.csv as `leanseg check` writes it, which leaves nothing to work out.
- A doubt is an error for a reading that may be wrong. Passing the check's table back confirms it.
- A label is folded when `text.fold` has put it in the one form in which names are compared.
"""
