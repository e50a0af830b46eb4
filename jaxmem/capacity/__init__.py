"""Capacity planning: the memory and time that a recipe needs on given hardware, and checks of the local devices."""
