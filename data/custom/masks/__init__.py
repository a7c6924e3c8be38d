"""From the values stored in mask files to class ids."""
