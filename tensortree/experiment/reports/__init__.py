"""Self-contained HTML reports for one run or a comparison of several runs."""
