"""The name of every option that the old port's scripts had, in 2024 or 2025."""

from pathlib import Path

ROOT = Path(__file__).parent.parent

OLD_OPTIONS = {
    "scripts/train.py": """
        add_datetime amp_level aspect_ratio batch_size betas bucket_config caption_column ckpt_max_keep
        ckpt_save_interval ckpt_save_steps clip_grad csv_path custom_train data_multiprocessing dataset_name
        dataset_sink_mode debug decay_steps device_target disable_flip drop_overflow_update dsp dtype ema_decay
        enable_flash_attention enable_sequence_parallelism end_learning_rate epochs filter_data frame_stride
        freeze_y_embedder global_bf16 gradient_accumulation_steps group_strategy image_size init_loss_scale jit_level
        log_interval log_level loss_scale_factor loss_scaler_type manual_pad mask_ratios max_device_memory max_grad_norm
        max_image_size max_rowsize mode model_max_length model_version noise_scheduler num_eval_timesteps num_frames
        num_parallel_workers num_recompute_blocks num_workers_batch num_workers_dataset optim optim_eps output_path
        parallel_mode patchify pre_patchify prefetch_size pretrained_model_path profile resolution resume sample_method
        save_graphs scale_window scheduler sd_scale_factor seed sequence_parallel_shards sink_size space_scale
        start_learning_rate step_mode t5_model_dir t5_model_name_or_path text_embed_folder time_scale train_steps
        use_ema use_parallel use_recompute use_timestep_transform vae_amp_level vae_checkpoint vae_dtype
        vae_keep_gn_fp32 vae_latent_folder vae_micro_batch_size vae_micro_frame_size vae_param_dtype vae_type
        val_batch_size val_bucket_config val_csv_path val_interval val_text_embed_folder val_vae_latent_folder
        val_video_folder validate video_backend video_column video_folder warmup_steps weight_decay zero_stage
    """,
    "scripts/inference.py": """
        amp_level append_timestr aspect_ratio batch_size captions ckpt_path condition_frame_edit condition_frame_length
        debug device_target dsp dtype enable_flash_attention enable_sequence_parallelism fps frame_interval
        guidance_channels guidance_scale image_size jit_level loop mask_strategy max_device_memory max_image_size
        max_num_frames mode model_max_length model_version num_frames num_samples output_path patchify pre_patchify
        prompt_path reference_path resolution sampling sampling_steps save_format save_latent sd_scale_factor seed
        space_scale t5_dtype t5_model_dir t5_model_name_or_path text_embed_folder time_scale use_parallel use_vae_decode
        vae_checkpoint vae_dtype vae_micro_batch_size vae_micro_frame_size vae_type
    """,
    "scripts/infer_t5.py": """
        amp_level batch_size caption_column captions csv_path device_target dtype enable_flash_attention mode
        model_max_length output_path precision_mode prompt_path seed t5_model_dir t5_model_name_or_path use_parallel
        use_recompute
    """,
    "scripts/infer_vae.py": """
        allow_overwrite batch_size caption_column csv_path device_target dl_return_all_frames dtype
        enable_flash_attention filter_data frame_stride global_bf16 image_size mode output_path precision_mode
        resize_by_max_value save_distribution sd_scale_factor seed transform_name use_parallel use_recompute
        vae_checkpoint vae_micro_batch_size video_column video_folder
    """,
    "scripts/infer_vae_decode.py": """
        device_target fps latent_folder mode output_path save_format sd_scale_factor seed use_fp16 vae_checkpoint
    """,
    "scripts/train_vae.py": """
        add_datetime amp_level batch_size betas bucket_config caption_column ckpt_max_keep ckpt_save_interval
        ckpt_save_steps clip_grad csv_path data_multiprocessing dataset_name dataset_sink_mode debug decay_steps
        device_target drop_overflow_update dtype ema_decay enable_flash_attention end_learning_rate epochs flip
        frame_stride freeze_vae_2d global_bf16 gradient_accumulation_steps group_strategy image_size init_loss_scale
        jit_level kl_loss_weight log_interval log_level loss_scale_factor loss_scaler_type mask_ratios max_device_memory
        max_grad_norm max_image_size max_rowsize micro_batch_size micro_frame_size mixed_image_ratio mixed_strategy mode
        model_type num_frames num_parallel_workers num_recompute_blocks optim optim_eps output_path parallel_mode
        perceptual_loss_weight pre_patchify pretrained_model_path profile random_crop resume scale_lr scale_window
        scheduler sd_scale_factor seed sink_size start_learning_rate step_mode train_steps use_discriminator use_ema
        use_image_identity_loss use_parallel use_real_rec_loss use_recompute use_z_rec_loss vae_amp_level vae_checkpoint
        vae_keep_gn_fp32 vae_param_dtype video_column video_folder warmup_steps weight_decay
    """,
    "scripts/inference_vae.py": """
        batch_size ckpt_path csv_path device_target dtype encode_only eval_loss expand_dim_t frame_stride image_size
        mixed_image_ratio mixed_strategy mode model_config num_frames num_parallel_workers output_path save_vis
        save_z_dist use_temporal_vae video_column video_folder
    """,
    "tools/convert_pt2ms.py": "src target",
    "tools/convert_vae.py": "src target",
    "tools/convert_vae_3d.py": "from_vae2d spatial_vae_only src target",
    "tools/convert_t5.py": "src target",
}
