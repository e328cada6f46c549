"""The tests, and in lab/ the CPU cluster that they run on."""
