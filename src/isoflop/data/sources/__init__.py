"""Where documents come from: local files, installed Python source, and the Hugging Face Hub."""
