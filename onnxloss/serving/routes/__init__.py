"""What each route takes and gives. These functions know nothing of HTTP but its errors."""
