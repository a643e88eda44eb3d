//! Named inputs: tables, parameters and their placeholders.
