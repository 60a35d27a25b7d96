from tensortree.cli import main

main()
