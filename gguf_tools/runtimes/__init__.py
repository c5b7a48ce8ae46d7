"""What llama.cpp and other runtimes need of a file."""
