"""Run a file in a llama.cpp or an Ollama that users have, through its own server, and see if it behaves."""
