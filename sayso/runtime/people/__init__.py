"""Who people are, what they may use, and what is remembered about them."""
