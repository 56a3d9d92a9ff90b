"""The pages that show a run or a folder of samples."""
