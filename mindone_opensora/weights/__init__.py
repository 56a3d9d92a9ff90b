"""Weight files and their names, without MindSpore."""
