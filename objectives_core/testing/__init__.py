"""The conformance kit: invariants that every objective must hold."""
