"""The jobs that store and change runs: submitting, deciding, controlling and ending them."""
