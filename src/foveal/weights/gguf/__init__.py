"""llama.cpp's files, in Hugging Face's settings and names, so that one model serves both."""
