"""Images, from a row's cells to `TokenSequence.images`. Pillow is imported only once one is met."""
