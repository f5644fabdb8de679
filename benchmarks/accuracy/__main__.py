from benchmarks.accuracy import main

main()
