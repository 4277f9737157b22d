"""HTTP, with Starlette. Start with app.py."""
