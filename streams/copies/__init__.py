"""Moving values between the host and a buffer: uploads, downloads and borrows."""
