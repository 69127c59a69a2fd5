from shunter_service.cli import main

main()
