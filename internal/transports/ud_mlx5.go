package transports

import "github.com/gouct/gouct/uct/mlx5"

func init() { all = append(all, mlx5.UD{Hardware: mlx5Hardware}) }
