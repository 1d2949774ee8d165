"""The hash-chained record of who asked, agreed and did what."""
