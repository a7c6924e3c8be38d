"""What runs are compared with, and the tables and pages that show the results."""
