"""The engine that works on a Spark cluster. Each of its tasks runs the local engine on one partition."""
