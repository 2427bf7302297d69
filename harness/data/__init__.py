"""Dataset layouts and image decoding."""
