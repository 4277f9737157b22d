"""From a conversation to the tokens that count: read it, render it with the model's template, and find its turns."""
