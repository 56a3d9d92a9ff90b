"""From a table of clips to ordered batches, without MindSpore."""
