"""The tables that format 3 adds to the schema `walbeam`: one file each, named after its table."""
