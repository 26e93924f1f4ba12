# brownie_hooks.py supplies the compiler and the networks `development` (Anvil) and `ganache`.
compiler:
  evm_version: shanghai # the last fork that Ganache runs
  solc:
    version: 0.8.39
    optimizer:
      enabled: true
      runs: 2000
    remappings:
      - "@openzeppelin=node_modules/@openzeppelin"

networks:
  development:
    gas_price: 2 gwei # Ganache never mines at brownie's default of 0
