"""What walbeam keeps on the target: its schema `walbeam`, and its advisory locks."""
