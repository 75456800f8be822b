from towline.worker.supervisor import main

main()
