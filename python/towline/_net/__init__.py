"""The connection to a coordinator, and the streams on it. Only this folder imports gRPC."""
